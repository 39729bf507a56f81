"""The Streamlit app. It shows what `rollscope.queries` answers, and holds no SQL or analysis of its own."""
