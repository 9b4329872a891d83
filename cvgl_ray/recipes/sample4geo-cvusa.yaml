description: Sample4Geo on CVUSA, with every pair and hard negatives
extends: _sample4geo
model:
  query_size: [140, 768]
stages:
  supervised:
    selector: {hard_negatives: true, list_length: 128, geographic: true, refresh_epochs: 4}
    epochs: 40
    warmup_epochs: 1
    batches: {hard_share: 0.5}
    augment:
      turn_and_roll: 0.75
      query: {grid_ratio: 0.5}
