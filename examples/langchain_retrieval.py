"""Answer a question from a few notes, with LangChain on one Bee server.

pip install langchain-openai
bee models pull HuggingFaceTB/SmolLM2-135M-Instruct
bee models pull sentence-transformers/all-MiniLM-L6-v2
bee serve
python examples/langchain_retrieval.py http://127.0.0.1:8080
"""

import sys

from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

NOTES = [
    "The spare key is under the blue flowerpot.",
    "The train to the coast leaves at 7:40.",
    "Bread needs 35 minutes in a hot oven.",
]
QUESTION = "Where is the spare key?"

server = {"base_url": f"{sys.argv[1]}/v1", "api_key": "none"}
# Otherwise LangChain sends the ids of OpenAI's own tokenizer, which mean other words here.
embedder = OpenAIEmbeddings(
    model="sentence-transformers/all-MiniLM-L6-v2", check_embedding_ctx_length=False, **server
)
chat = ChatOpenAI(
    model="HuggingFaceTB/SmolLM2-135M-Instruct", temperature=0, max_tokens=40, **server
)

[found] = InMemoryVectorStore.from_texts(NOTES, embedder).similarity_search(QUESTION, k=1)
print(found.page_content)
print(chat.invoke(f"{found.page_content}\n\n{QUESTION}").content)
