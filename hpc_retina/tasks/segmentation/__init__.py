"""`segment`, and the segmentation of fundus photographs."""
