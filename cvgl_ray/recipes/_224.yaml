# UCVGL-Small, which is also the model of PPLR's Table 11.
model:
  backbone: convnext_small.fb_in22k_ft_in1k
  query_size: [224, 224]
  reference_size: [224, 224]
