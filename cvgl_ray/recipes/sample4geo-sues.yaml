description: Sample4Geo adapted to one height of SUES-200, untuned; no paper has this row
extends: sample4geo-university
stages:
  supervised:
    batches: {min_steps: 300}  # as many as on University-1652; one pass would be 50
