description: UCVGL-Base on CVUSA, without labels (PPLR's baseline)
extends: [_ucvgl, _cvusa]
