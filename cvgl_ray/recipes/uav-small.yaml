description: Retrieval, reranking and LocFusion, laptop-sized, for a map with photos of known position or a map alone
model:
  backbone: convnext_atto.d2_in1k
  depth: 3
  head: rings
  photo_share: 1
  turns: 4
  query_size: [96, 96]
  reference_size: [96, 96]
stages:
  retrieval:
    kind: retrieval
    epochs: 5
    batches: {size: 48, min_steps: 100}
    max_steps: 100
    lr: 1.0e-3
    warmup_epochs: 0.3
    temperature: 0.03
    min_iou: 0.39  # in so few steps, semi-positives blur more than they teach
    held_out: 0.25
    # Half of a CPU's backward pass, for little gain.
    frozen: [stem.*, stages.0.*, '*.conv_dw.*']
    augment:
      mirror: 0.5
      query: {quarter_turn: 0.75}
      reference: {quarter_turn: 0.75}
  rerank:
    kind: rerank
    shortlist: 20
    tokens: 36
    matches: 1
    token_width: 64
    width: 32
    layers: 1
    poses: {grid: 6, aspect: 1.333}
    # With the pose vote the heads know far more than the global score, which eq. 47 would otherwise let lead.
    baseline: {retrieval: 0.05, positive: 0.5, overlap: 0.45, prior: 0}
    epochs: 2
    batches: {size: 16, min_steps: 100}
    lr: 3.0e-3
    warmup_epochs: 0.2
  calibrate:
    kind: calibrate
    width: 32
    layers: 1
    loss: {temperature: 0.1}
    epochs: 3
    batches: {size: 32, min_steps: 100}
    lr: 2.0e-3
    warmup_epochs: 0.2
  fuse:
    kind: fuse
    width: 32
    layers: 1
    tile_m: 200
    anchors: 3
    loss: {quadratic: 0.05}
    epochs: 4
    batches: {size: 32, min_steps: 100}
    lr: 2.0e-3
    warmup_epochs: 0.2
