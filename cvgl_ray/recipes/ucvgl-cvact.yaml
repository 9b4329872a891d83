description: UCVGL-Base on CVACT, without labels (PPLR's baseline)
extends: [_ucvgl, _cvact]
