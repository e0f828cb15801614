"""Gradient training: unconstrained coordinates for a model, losses, and a trainer on Optax.

Only `fit` needs Optax. The running statistics of `gdajax.streaming` are here too, for heads that
follow a network's features in closed form.
"""

from gdajax.streaming import empty, forget, grow, update
from gdajax.train.coordinates import Constrain, Free, unconstrain
from gdajax.train.losses import blended_loss, discriminative_loss, generative_loss
from gdajax.train.trainer import TrainInfo, fit

__all__ = ["fit", "TrainInfo", "unconstrain", "Constrain", "Free"]
__all__ += ["discriminative_loss", "generative_loss", "blended_loss"]
__all__ += ["empty", "update", "forget", "grow"]
