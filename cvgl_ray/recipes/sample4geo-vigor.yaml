description: Sample4Geo on VIGOR, with every pair and hard negatives
extends: sample4geo-cvusa
model:
  query_size: [384, 768]
