title: Attacks on each band
about: >-
  Which frequencies break a standard model, and which of its features does an attack disturb?
  The paper's Figures 1, 2, 8 and 9.
study:
  models: [resnet50.a1_in1k]
  # Where the attacks act.
  bands: [full, "bp0:120:15"]
  # The filters that an attacked image is then seen through.
  views: [full, lp10, lp30, lp65, lp110, hp10, hp30]
  # The low frequencies of claim 4.
  low: lp30
  # Eight rings of equally many bins, and a random mask of as many.
  rings: ["ring1:8of8", ring1of8_random0]
follow_size: [bands, views, low]
runs:
  attack:
    each: models
    eval:
      model.name: "{item}"
      attack.method: [fpgd, fpgd_l, strict]
      attack.bands: "{bands}"
  views:
    each: models
    eval:
      model.name: "{item}"
      eval.bands: "{views}"
      attack.method: [fpgd, fpgd_l]
      attack.bands: "{bands}"
      attack.placement: filter_last
  # The controls try several budgets, since under one both sides may lose every image.
  adaptive:
    each: models
    eval:
      model.name: "{item}"
      eval.bands: "full,{low}"
      eval.gradient_limit: 0
      attack.method: thorough
      attack: {bands: full, placement: adaptive, limit: 1000}
      attack.eps: [0.1/255, 0.3/255, 1/255, 3/255]
  energy:
    each: models
    eval:
      model.name: "{item}"
      eval.bands: "full,{low}"
      eval.gradient_limit: 0
      attack.method: thorough
      attack: {bands: full, placement: adaptive, limit: 1000, norm: l2}
      attack.eps: [0.06, 0.2, 0.6, 2]
  rings:
    each: models
    eval:
      model.name: "{item}"
      eval.bands: full
      eval.gradient_limit: 0
      attack: {method: fpgd_l, bands: "{rings}", placement: filter_first, limit: 1000}
      attack.eps: [0.1/255, 0.3/255, 1/255, 3/255]
  # Each image's distance from failing, which needs no budget.
  distances:
    each: models
    eval:
      model.name: "{item}"
      eval.bands: "full,{low}"
      eval.gradient_limit: 0
      attack: {method: min_norm, bands: full, placement: adaptive, norm: l2, limit: 1000}
  ring_distances:
    each: models
    eval:
      model.name: "{item}"
      eval.bands: full
      eval.gradient_limit: 0
      attack: {method: min_norm, bands: "{rings}", placement: filter_first, norm: l2, limit: 200}
figures: [attacks]

# A shallow network, since a briefly trained MobileNetV1 falls to 0.25/255 in every band. The
# images are just large enough for the cue at radius 82, and the controls take a cheap attack.
demo:
  study:
    models: [test_resnet]
    bands: [full, bp0-15, bp15-30, bp75-90]
    views: [full, lp30]
    rings: ["ring1:3of3", ring1of3_random0]
  runs:
    train:
      each: models
      train:
        model.name: "{item}"
        data.size: 176
        train.epochs: 2
        train.limit: 768
        attack.method: none
        eval.bands: full
    attack:
      model: train
      eval: {attack.eps: 8/255, eval.limit: 30}
    views:
      model: train
      eval: {attack.eps: 8/255, attack.steps: 5, eval.limit: 30}
    adaptive:
      model: train
      eval: {attack.method: strict, attack.eps: [2/255, 6/255], attack.steps: 3, eval.limit: 30}
    energy:
      model: train
      eval: {attack.method: strict, attack.eps: [2, 7], attack.steps: 3, eval.limit: 30}
    rings:
      model: train
      eval: {attack.eps: [2/255, 6/255], attack.steps: 3, eval.limit: 30}
    distances:
      model: train
      eval: {eval.limit: 18}
    ring_distances:
      model: train
      eval: {eval.limit: 6}
