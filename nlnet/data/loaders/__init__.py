"""The input pipelines that run in tf.data. Only these and views.py import TensorFlow."""
