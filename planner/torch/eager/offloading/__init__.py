"""Moves values that a tape keeps to pinned host memory, and brings them back for its backward pass.

A copy has to start long before its memory is wanted. So unlike dropping it needs a `forecast`, which is read off the
step's record, and from which `orders` are made. The `offloader` carries them out, and also sends what it must when
there is no other room. Each value travels as a `parcel`, over the card's `link`, to a stretch of the `pinned` memory.
"""
