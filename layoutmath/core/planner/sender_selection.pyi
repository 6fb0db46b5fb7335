# Compiled code alone uses this module; see sender_selection.pxd.
