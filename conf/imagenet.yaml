# The paper's setting. The recipe is the default of every train.* key. Needs data.path.
data:
  size: 224
  batch_size: 512
model:
  name: mobilenetv1_100
train:
  epochs: 100
  optimizer: sgd
