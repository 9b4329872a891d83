description: Sample4Geo on University-1652, with every pair
extends: _sample4geo
stages:
  supervised:
    epochs: 1
    warmup_epochs: 0.1
    augment:
      reference: {quarter_turn: 0.75}
