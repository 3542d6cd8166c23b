title: Training ideas beside a baseline
about: >-
  Does an augmentation or an objective make a model more accurate on clean, filtered, corrupted or
  attacked images than the same training without it?
study:
  # One training for each: a built-in name, or your own as FILE.py:FACTORY.
  augment: [apr, hybrid_augment, afa, noise]
  objective: []
  seeds: [0, 1, 2]
  bands: [full, lp10, lp30, lp65, hp10, hp30]
  # Names of computed corruptions, or the folder of a stored set.
  corruptions: all
follow_size: [bands]
optional: [augment, objective]
needs: {corruptions: imagecorruptions}
runs:
  # The evaluations below measure the finished models, so training measures only accuracy.
  baseline:
    train: {attack.method: none, eval.bands: full}
  augment:
    each: augment
    train: {attack.method: none, eval.bands: full, train.augment: "{item}"}
  objective:
    each: objective
    train: {attack.method: none, eval.bands: full, train.objective: "{item}"}
  test:
    model: [baseline, augment, objective]
    eval:
      eval.bands: "{bands}"
      attack: {method: thorough, bands: full, placement: adaptive, limit: 500}
  corrupted:
    model: [baseline, augment, objective]
    eval:
      eval.corruptions: "{corruptions}"
      eval.gradient_limit: 0
      eval.limit: 1000
figures: [remedies]

# Images of this size hold only the cue at radius 22.
demo:
  study:
    augment: [apr, noise]
    bands: [full, lp15, lp30, hp15]
    corruptions: [gaussian_noise, shot_noise, defocus_blur, fog, contrast, jpeg_compression]
  runs:
    baseline:
      train: {data.size: 48}
    augment:
      train: {data.size: 48}
    objective:
      train: {data.size: 48}
    test:
      eval: {attack.limit: 60}
    corrupted:
      eval: {eval.limit: 60}
