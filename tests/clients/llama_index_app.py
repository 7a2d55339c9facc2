"""A LlamaIndex application. It runs in the clients' environment and prints what it saw as JSON."""

import json
import sys

from llama_index.core import Document, VectorStoreIndex
from llama_index.embeddings.openai_like import OpenAILikeEmbedding
from llama_index.llms.openai_like import OpenAILike
from llama_index.postprocessor.jinaai_rerank import JinaRerank

if __name__ == "__main__":
    url, chat_model, embedder, reranker, question, *texts = sys.argv[1:]
    embedding = OpenAILikeEmbedding(model_name=embedder, api_base=url, max_retries=0)
    index = VectorStoreIndex.from_documents(
        [Document(text=text) for text in texts], embed_model=embedding
    )
    retrieved = index.as_retriever(similarity_top_k=4).retrieve(question)
    chat = {"is_chat_model": True, "temperature": 0, "max_tokens": 40, "max_retries": 0}
    engine = index.as_query_engine(
        llm=OpenAILike(model=chat_model, api_base=url, api_key="none", **chat),
        similarity_top_k=4,
        node_postprocessors=[JinaRerank(top_n=2, model=reranker, base_url=url, api_key="none")],
    )
    answer = engine.query(question)
    seen = {
        "retrieved": [(node.text, node.score) for node in retrieved],
        "reranked": [(node.text, node.score) for node in answer.source_nodes],
        "answer": str(answer),
    }
    print(json.dumps(seen))
