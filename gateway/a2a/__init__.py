"""The A2A wire format, with no I/O.

Inside the gateway everything is A2A 1.0 ProtoJSON in plain dicts. An event is a 1.0 StreamResponse.
"""
