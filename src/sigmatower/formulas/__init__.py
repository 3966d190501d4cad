"""The elementary functions with all their orders, on which activations and networks both build.

Horner's rule in σ(z) or tanh(z), the textbook route to a tower, loses every digit in the tails.
The forms here multiply by the decaying factor last, and in two halves so that it cannot underflow
before the result does, and they clamp z wherever it multiplies such a tail.
"""
