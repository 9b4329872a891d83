model:
  backbone: test_convnext
  pretrained: false
  depth: 2
  query_size: [32, 32]
  reference_size: [32, 32]
precision: float32
stages:
  retrieval:
    kind: retrieval
    epochs: 2
    batches: {size: 4}
    max_steps: 2
    held_out: 0.5
    augment:
      query: {quarter_turn: 0.75}
  rerank:
    <<: &small {width: 8, layers: 1, epochs: 2, batches: {size: 7}, lr: 2.0e-3}
    kind: rerank
    shortlist: 12
    tokens: 10
    matches: 2
    token_width: 8
    poses: {grid: 4, headings: 4, scales: [0.7, 1.4], shifts: 3}
    views: 2
    augment: {color: {brightness: 0.2}}
  calibrate: {<<: *small, kind: calibrate}
  fuse: {<<: *small, kind: fuse, tile_m: 200, anchors: 2}
