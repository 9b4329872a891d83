description: UCVGL-Base on VIGOR with 10% of the pairs, in every city of the split
extends: [_ucvgl, _vigor, _semi, _ucvgl-anchors]
