# What PPLR and UCVGL set for CVUSA. Extend it after _pplr or _ucvgl.
stages:
  projection: {fov_deg: 175, panorama_size: [224, 1232]}
  self_train:
    selector: {threshold: 0.05}
