/* A GPU gets a copy of each constant. A CPU reads it where it is. */
static es_status es_hold(${name}_handle *handle, const char *path) {
  (void)path;
  for (int i = 0; es_constants[i].data; i++) {
    void **address = &handle->held.addresses[i];
    if (!ES_RUNS_AHEAD) {
      *address = (void *)es_constants[i].data;
      continue;
    }
    ES_TRY(${name}_allocate(handle, es_constants[i].bytes, address));
    ES_TRY(${name}_upload(handle, *address, es_constants[i].data, es_constants[i].bytes));
  }
  return ES_OK;
}

static void es_let_go(${name}_handle *handle) {
  for (int i = 0; ES_RUNS_AHEAD && es_constants[i].data; i++)
    ${name}_release(handle, handle->held.addresses[i]);
}

es_status ${name}_create(${name}_handle **handle, int setting) {
  return es_create(handle, setting, NULL);
}
