band: lp10
seed: 0
out: run
data:
  path: stripes
  builtin: null
  labels: null
  file_column: null
  label_column: null
  first_label: 0
  class_map: null
  class_order: null
  size: 32
  batch_size: 8
  workers: 0
  min_crop_area: 0.8
  val_fraction: 0.1
  skip_damaged: false
  seed: 0
  subsets: proportional
  crop_pct: null
  augmentation: auto
  padding: reflect
  flip: true
  train_split: null
  val_split: null
  bit_depth: null
  alpha: null
  quantise: false
model:
  name: mobilenetv1_001
  checkpoint: null
  pretrained: false
  mean: null
  std: null
  weights: null
  args: {}
  normalisation: null
  fill: null
  edited_code: refuse
train:
  epochs: 2
  optimizer: adamw
  lr: 0.05
  momentum: 0.9
  weight_decay: null
  warmup_epochs: 5.0
  label_smoothing: 0.1
  limit: null
  augment:
  - mixup:0.2
  - apr
  objective: paired
  random_bands: []
  adversarial:
    method: none
    band: in
    eps: 0.00392156862745098
    steps: 3
    step_size: null
    random_start: false
  checkpoint_steps: 1000
  checkpoint_minutes: 10.0
  ema_decay: 0.5
eval:
  bands:
  - lp4
  - hp8
  limit: null
  training_images: drop
  sweep_limit: 2000
  gradient_limit: 64
  heatmap_stride: 0
  heatmap_norm: 8.0
  heatmap_limit: 256
  perturbations: null
  corruptions: null
  layers: null
  layers_limit: 128
attack:
  method: null
  bands:
  - in
  - out
  eps:
  - 0.03137254901960784
  steps: 2
  step_size: null
  random_start: false
  placement:
  - filter_first
  limit: null
  round_8bit: false
  noise_control: false
  norm: linf
  loss: null
  target: null
  queries: 5000
  save: false
trainer:
  accelerator: cpu
  devices: null
  num_nodes: null
  precision: 32-true
  accumulate_grad_batches: null
  sync_batchnorm: false
  gradient_clip_val: null
  deterministic: false
  log_every_n_steps: 4
  compile: false
  timeout_minutes: 30.0
wandb:
  mode: auto
  project: lightning-freq
  entity: null
  group: null
  tags: []
