"""Users' own Keras models: saving, loading, checking, and adding NLConv and NLPool to them."""
