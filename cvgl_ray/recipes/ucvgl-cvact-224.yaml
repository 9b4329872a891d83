description: UCVGL-Small on CVACT, without labels (PPLR's Table 3)
extends: [ucvgl-cvact, _224]
