description: PPLR on CVACT with 10% of the pairs, ConvNeXt-Small at 224 px (the paper's Table 11)
extends: [pplr-cvact, _224, _semi]
