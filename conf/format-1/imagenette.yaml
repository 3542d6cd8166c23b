# The preset as it was for runs of format 1, which go on under it.
data:
  builtin: imagenette
  size: 160
  batch_size: 32
  min_crop_area: 0.35
model:
  name: mobilenetv1_025
train:
  epochs: 18
  optimizer: adamw
  lr: 0.016
eval:
  sweep_limit: 300
attack:
  limit: 100
