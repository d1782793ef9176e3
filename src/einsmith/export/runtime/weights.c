/* A CPU reads the weights where they are mapped. A GPU gets a copy. */
static es_status es_hold(${name}_handle *handle, const char *path) {
  es_held *held = &handle->held;
  ES_TRY(es_map_weights(&held->file, path, $size, (const uint64_t[]){$sums}));
  if (ES_RUNS_AHEAD) {
    ES_TRY(${name}_allocate(handle, held->file.bytes, &held->addresses[0]));
    ES_TRY(${name}_upload(handle, held->addresses[0], held->file.data, held->file.bytes));
  } else {
    held->addresses[0] = held->file.data;
  }
  ES_TRY(${name}_allocate(handle, $state_bytes, &held->addresses[1]));
  return ${name}_reset(handle);
}

static void es_let_go(${name}_handle *handle) {
  if (ES_RUNS_AHEAD) ${name}_release(handle, handle->held.addresses[0]);
  ${name}_release(handle, handle->held.addresses[1]);
  es_unmap(&handle->held.file);
}

es_status ${name}_open(${name}_handle **handle, int setting, const char *weights) {
  return es_create(handle, setting, weights ? weights : $file);
}

es_status ${name}_create(${name}_handle **handle, int setting) {
  return ${name}_open(handle, setting, NULL);
}

es_status ${name}_reset(${name}_handle *handle) {
  ES_REQUIRE(handle, ES_ERROR_ARGUMENT, "the handle is NULL");
  for (const es_state *state = es_states; state->start >= 0; state++) {
    char *zeros = state->source ? NULL : calloc(state->bytes + 1, 1);
    ES_REQUIRE(state->source || zeros, ES_ERROR_MEMORY, "out of memory");
    es_status status = ${name}_upload(handle, (char *)handle->held.addresses[1] + state->start,
        zeros ? zeros : handle->held.file.data + state->source, state->bytes);
    free(zeros);
    ES_TRY(status);
  }
  return ES_OK;
}
