# What PPLR and UCVGL set for CVACT. Extend it after _pplr or _ucvgl.
stages:
  projection: {fov_deg: 170, panorama_size: [832, 1664]}
  self_train:
    selector: {threshold: 0.025}
