"""Enrolment by a one-time code, and the renewal of certificates. A device's private key never leaves it.

Theory of operation

Every listener of a fleet's broker demands a certificate from the fleet's authority. Enrolment and renewal use those
listeners, so they need no other port. Each logs in with a certificate of its own kind, whose access rules allow only
asking the *registrar*, which runs beside the broker and signs for the authority.

- A code (`code.py`) holds a *code certificate*, the secret from which its key is derived, and the authority's public
  key. With it the device verifies the broker, logs in, and sends a signing request for a key that it has made
  (`enrolling.py`). The registrar ties the code to that key, so only the same request succeeds a second time.
- The answer holds two certificates for the device's key. One lasts a year, and is for the fleet's work. The *renewal
  certificate* lasts as long as the fleet, and is only for asking for the next yearly one (`renewal.py`). So a device
  whose certificate has expired can still prove that it has its key. Revoking a device revokes both, and its code.

Only `code.py` and `enrolling.py` need the `cryptography` package.
"""
