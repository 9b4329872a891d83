# The panorama size and threshold of UCVGL's VIGOR script. Extend it after _pplr or _ucvgl.
model:
  query_size: [384, 768]
stages:
  projection:
    fov_deg: 172  # our choice: a camera 2.5 m up then sees about one tile's 73 m
  self_train:
    selector: {threshold: 0.035}
