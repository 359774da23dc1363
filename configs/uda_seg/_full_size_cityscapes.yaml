# At full size, Cityscapes' rectification marks and bonnet are marked on the whole image, before cropping.
teacher:
  margins: [0, 0]
  image_margins: [30, 240, 30]
