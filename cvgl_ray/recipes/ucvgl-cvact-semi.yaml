description: UCVGL-Small on CVACT with 10% of the pairs (PPLR's Table 11)
extends: [ucvgl-cvact, _224, _semi, _ucvgl-anchors]
