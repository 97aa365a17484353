"""A private Ray cluster inside one allocation, for Ray Train and Ray Tune."""
