title: Retraining on one band
about: >-
  How much of the class does each band hold, and does a model that knows one band resist attacks
  inside and outside it? The paper's Table 1 and Figures 1 and 4.
study:
  # The paper's bands, and three rings of equally many bins that leave out the spectrum's corners.
  bands: [full, lp10, lp30, lp65, hp10, hp30, hp65, "bp0:120:15", "ring1:3of3_disc"]
follow_size: [bands]
runs:
  train:
    each: bands
    train:
      band: "{item}"
  matrix:
    model: train
    eval:
      eval.bands: "{bands}"
  attack:
    model: train
    eval:
      attack.method: [fpgd, strict]
      attack.bands: [in, out]
    for:
      full:
        attack.bands: "{plain_bands},{plain_complements}"
  # Several budgets, since under one both models may lose every image.
  budgets:
    model: train
    eval:
      eval.gradient_limit: 0
      attack.method: thorough
      attack.bands: in
      attack.eps: [0.1/255, 0.3/255, 1/255, 3/255]
      attack.limit: 1000
    for:
      full:
        attack.bands: "{plain_bands}"
  # An attacker who changes the whole image, before the model's filter.
  adaptive:
    model: train
    eval:
      eval.gradient_limit: 0
      attack.method: thorough
      attack.bands: full
      attack.placement: adaptive
      attack.eps: [0.1/255, 0.3/255, 1/255, 3/255]
      attack.limit: 1000
  # The same attacker's distance from fooling each image, which needs no budget.
  distances:
    model: train
    eval:
      eval.gradient_limit: 0
      attack: {method: min_norm, bands: full, placement: adaptive, norm: l2, limit: 1000}
figures: [retraining]

# A shallow network, since a briefly trained MobileNetV1 falls to 0.25/255 in every band. The
# images are just large enough for the cue at radius 82, and the controls take a cheap attack.
demo:
  study:
    bands: [full, lp65, bp15-30, bp45-60, bp75-90]
  runs:
    train:
      train:
        model.name: test_resnet
        data.size: 176
        train.epochs: 2
        train.limit: 768
        attack.method: none
        eval.bands: "{item}"
        eval.limit: 60
        eval.gradient_limit: 0
    matrix:
      eval: {eval.limit: 120, eval.gradient_limit: 0}
    attack:
      eval: {attack.eps: 4/255, attack.steps: 3, eval.limit: 18, eval.gradient_limit: 0}
    budgets:
      eval: {attack.method: strict, attack.eps: [1/255, 4/255], attack.steps: 3, eval.limit: 18}
    adaptive:
      eval: {attack.method: strict, attack.eps: [1/255, 4/255], attack.steps: 3, eval.limit: 18}
    distances:
      eval: {eval.limit: 12}
