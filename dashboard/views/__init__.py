"""One module for each page. (A folder called `pages` would be picked up by Streamlit itself.)"""
