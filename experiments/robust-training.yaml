title: Frequency and robustness
about: >-
  Does a network become more robust when it is made less sensitive to high frequencies, or made
  to use a broader range of them? The question that the paper ends on.
study:
  # The first one is the baseline that the others are compared with.
  variants:
    - standard
    - low-pass
    - band-augmentation
    - adversarial-all
    - adversarial-low
    - adversarial-high
    - adversarial-inner
    - adversarial-outer
    - adversarial-random
  low: lp30
  high: hp30
  # What band augmentation draws from, and what every model is then seen through.
  bands: [full, lp30, lp65, hp10, hp30, bp15-30, bp30-45]
  eps: 2/255
  # The attack of adversarial-all, -low and -high.
  method: fpgd
follow_size: [low, high, bands]
runs:
  train:
    each: variants
    train:
      train.adversarial.eps: "{eps}"
    for:
      standard: {}
      low-pass: {band: "{low}"}
      band-augmentation: {train.random_bands: "{bands}"}
      adversarial-all: {train.adversarial: {method: "{method}", band: full}}
      adversarial-low: {train.adversarial: {method: "{method}", band: "{low}"}}
      adversarial-high: {train.adversarial: {method: "{method}", band: "{high}"}}
      # Half of the bins each, under an attack that does not leak into the other half.
      adversarial-inner: {train.adversarial: {method: strict, band: ring1of2}}
      adversarial-outer: {train.adversarial: {method: strict, band: ring2of2}}
      adversarial-random: {train.adversarial: {method: strict, band: ring2of2_random0}}
  clean:
    model: train
    eval:
      eval.bands: "{bands}"
      eval.heatmap_stride: 16
  attack:
    model: train
    eval:
      attack.method: [fpgd, apgd, strict]
      attack.bands: "full,{low},{high}"
      attack.eps: "{eps}"
      attack.steps: 20
      attack.placement: adaptive
  thorough:
    model: train
    eval:
      eval.gradient_limit: 0
      attack.method: thorough
      attack.bands: full
      attack.eps: "{eps}"
      attack.placement: adaptive
      attack.limit: 1000
figures: [robustness]

# Six models, so shallow ones at a size that holds only the demo's lower cue.
demo:
  study:
    variants: [standard, low-pass, band-augmentation, adversarial-all, adversarial-low, adversarial-high]
    bands: [full, lp30, hp30, bp15-30]
    eps: 8/255
  runs:
    train:
      train:
        model.name: test_resnet
        data.size: 80
        train.epochs: 2
        train.adversarial.steps: 1
        attack.method: none
        eval.bands: full
    clean:
      eval: {eval.heatmap_stride: 10, eval.heatmap_norm: 4, eval.heatmap_limit: 18}
    attack:
      eval: {attack.steps: 3, attack.limit: 30}
    thorough:
      eval: {attack.limit: 6}
