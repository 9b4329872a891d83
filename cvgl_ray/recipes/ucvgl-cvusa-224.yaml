description: UCVGL-Small on CVUSA, without labels (PPLR's Table 3)
extends: [ucvgl-cvusa, _224]
