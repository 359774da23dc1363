"""Classification at a low and then a high resolution, with a synthetic unknown class."""
