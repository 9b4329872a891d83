description: Sample4Geo adapted to DenseUAV, untuned; no paper has this row
extends: sample4geo-university
