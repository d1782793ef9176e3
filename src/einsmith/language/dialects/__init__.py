"""Antares's and AutoRT's languages. They end here: a typed program shows no trace of them."""
