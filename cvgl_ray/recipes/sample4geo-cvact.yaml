description: Sample4Geo on CVACT, with every pair and hard negatives
extends: sample4geo-cvusa
