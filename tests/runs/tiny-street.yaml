model:
  backbone: test_convnext
  pretrained: false
  head: safa
  attention_heads: 2
  shared: false
  query_size: [32, 128]
  reference_size: [64, 64]
precision: float32
stages:
  projection: {kind: projection, size: 36, panorama_size: [64, 256]}
  cyclegan: {kind: cyclegan, epochs: 2, batches: {size: 8}, load_size: 36, crop_size: 32, channels: 4, blocks: 1, pool: 10}
  intra_view:
    kind: intra_view
    epochs: 1
    batches: {size: 8}
    lr: 1.0e-3
    first: &augment {mirror: 0.5, turn_and_roll: 0.5, query: {erase: 0.5}, reference: {color: {contrast: 0.3}}}
    second: {}
  ground_fake: {kind: ground_fake, epochs: 2, batches: {size: 8}, lr: 1.0e-3, augment: *augment}
  self_train:
    kind: pairs
    selector: {name: pplr, threshold: 0, keep_start: 1, keep_middle: 1, retain_start: 1, consistency_threshold: 0.01}
    epochs: 2
    batches: {size: 8}
    augment: *augment
