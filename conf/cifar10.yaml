# CIFAR-10 from scratch on two CPU cores. Downloaded unless data.path is given.
data:
  builtin: cifar10
  batch_size: 128
model:
  name: sprintnet_32
train:
  epochs: 10
  optimizer: muon
  lr: 0.04
  momentum: 0.8
eval:
  sweep_limit: 500
attack:
  limit: 200
