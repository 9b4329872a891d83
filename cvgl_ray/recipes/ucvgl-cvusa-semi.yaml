description: UCVGL-Small on CVUSA with 10% of the pairs
extends: [ucvgl-cvusa, _224, _semi, _ucvgl-anchors]
