# What the three benchmarks share. Their image sizes and the crop follow from the data sets and --hrda.
teacher:
  margins: [15, 120]  # Cityscapes' rectification marks and bonnet; the authors keep them for ACDC
feature_distance:
  classes: [traffic light, traffic sign, person, rider, car, truck, bus, train, motorcycle, bicycle]
train:
  steps: 40000
  batch_size: 2
  lr: 6.0e-5
  eval_every: 4000
