# Sample4Geo's released settings, as they are for every benchmark.
model:
  backbone: convnext_base.fb_in22k_ft_in1k_384
  head: average
  shared: true
  query_size: [384, 384]
  reference_size: [384, 384]
stages:
  supervised:
    kind: pairs
    selector: {name: labelled}
    batches: {size: 128}
    lr: 1.0e-3
    lr_schedule: cosine
    clip_value: 100
    label_smoothing: 0.1
    augment:
      mirror: 0.5
      query: &view
        color: {probability: 0.5, brightness: 0.15, contrast: 0.15, saturation: 0.15, hue: 0.15}
        blur: 0.15
        sharpen: 0.15
        erase: 0.3
        grid_ratio: 0.4
      reference: *view
