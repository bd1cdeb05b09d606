// llama_logits MODEL ID... writes llama.cpp's logits after every token to stdout, as F32.
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>

int main(int count, char **words) {
    ggml_backend_load_all_from_path(getenv("LLAMA_CPP_BIN"));
    struct llama_model *model = llama_model_load_from_file(words[1], llama_model_default_params());
    if (!model) return 1;
    struct llama_context_params settings = llama_context_default_params();
    // From 32 rows on, a build with BLAS leaves its quantized kernels and multiplies in F32.
    settings.n_ubatch = 16;
    settings.n_threads = settings.n_threads_batch = 1;
    struct llama_context *context = llama_init_from_model(model, settings);
    if (!context) return 1;

    struct llama_batch batch = llama_batch_init(count - 2, 0, 1);
    for (int i = 0; i < count - 2; i++, batch.n_tokens++) {
        batch.token[i] = atoi(words[i + 2]);
        batch.pos[i] = i;
        batch.n_seq_id[i] = batch.logits[i] = 1;
        batch.seq_id[i][0] = 0;
    }
    if (llama_decode(context, batch)) return 1;
    size_t vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    fwrite(llama_get_logits(context), sizeof(float), vocabulary * batch.n_tokens, stdout);
    return 0;
}
