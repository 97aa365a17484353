"""Decoding and cropping fundus photographs."""
