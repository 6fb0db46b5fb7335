"""Other frameworks' shardings as layouts, and back.

`torch`, `jax` and `mindspore` each have `to_layout` and `from_layout`. Import the one that you need: importing this
package loads no framework. What cannot be translated exactly is refused with the reason, never approximated.

`plain` has what the three `from_layout` share.
"""
