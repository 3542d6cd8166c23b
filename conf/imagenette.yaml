# Ten ImageNet classes, from scratch on two CPU cores. Downloaded unless data.path is given.
data:
  builtin: imagenette
  size: 160
  batch_size: 64
  min_crop_area: 0.35
model:
  name: sprintnet_patch4_32
train:
  epochs: 14
  optimizer: muon
  lr: 0.03
  momentum: 0.8
eval:
  sweep_limit: 300
attack:
  limit: 100
