title: Standard models through each band
about: >-
  Which frequencies do ordinary classifiers decide from, and what changes as higher ones are
  added? The paper's Figures 5, 6 and 7.
study:
  models:
    - resnet50.a1_in1k
    - mobilenetv1_100.ra4_e3600_r224_in1k
    - mobilenetv3_large_100.ra_in1k
    - efficientnet_b0.ra_in1k
    - vit_base_patch16_224.augreg2_in21k_ft_in1k
    - swin_tiny_patch4_window7_224.ms_in1k
  bands: [full, "lp10:110:10", "hp10:110:10"]
  # The low frequencies of claim 2.
  low: lp30
  # The cut-offs of claim 3's hybrids, on both sides of the paper's 30.
  radii: [8, 12, 16, 22, 30, 42, 56, 77]
follow_size: [bands, low, radii]
runs:
  sweep:
    each: models
    eval:
      model.name: "{item}"
      eval.bands: "{bands}"
  # lp1 keeps only the mean colour, and so is a blank image.
  controls:
    each: models
    eval:
      model.name: "{item}"
      eval.bands: "full,lp1,{low},not_{low},{low}_random0:2:1,lp{radii},hp{radii}"
      eval.gradient_limit: 0
  hybrids:
    each: models
    eval:
      model.name: "{item}"
      eval.bands: full
      eval.perturbations: "hybrid:{radii}"
      eval.gradient_limit: 0
figures: [sweep]

# These bands bracket the cue at radius 22, the only one that images of this size hold.
demo:
  study:
    models: [test_resnet]
    bands: [full, lp10, lp30, hp10, hp30]
    radii: [10, 30]
  runs:
    train:
      each: models
      train:
        model.name: "{item}"
        data.size: 80
        train.epochs: 2
        attack.method: none
        eval.bands: full
    sweep:
      model: train
    controls:
      model: train
    hybrids:
      model: train
