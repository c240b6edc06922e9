"""Every use of a name that is private to Keras, so that a new release can break only this file."""

from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

__all__ = ["get_keras_mask", "set_keras_mask"]
