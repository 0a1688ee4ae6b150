"""Conversations: their messages, the chat template, and the loss mask.

The terms of this package:

    marker     a special token that the template writes, such as `<|im_start|>`
    note       a run of digits that is put into a text before rendering, to find that text in the result
    disguise   notes that hide a marker which a message spells, so that it stays text
    sketch     a short conversation with notes for texts, which shows what the template writes around a turn
    frame      what the template writes before and after one of the assistant's turns
    stop       the token that ends such a turn
    outline    a conversation without its words: its roles, keys and tags
    remark     a warning about a record that is still used, such as that a part of it was left out
"""
